"""What `status` and `report` read: black boxes, torch's dumps and other processes."""
