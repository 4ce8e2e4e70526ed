"""What is wrong before training begins: the roll call, and the checks of init and doctor."""
