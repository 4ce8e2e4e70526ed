"""Jobs that run without safedist, judged from torch's dumps or from stacks alone."""
