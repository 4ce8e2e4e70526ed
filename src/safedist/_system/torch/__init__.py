"""Every private name of torch's, and every difference between its releases."""
