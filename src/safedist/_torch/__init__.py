"""Every private torch name and every difference between releases, found by feature."""
