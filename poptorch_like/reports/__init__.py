"""What an executor can tell about itself: its summary, its timeline and its profile."""
