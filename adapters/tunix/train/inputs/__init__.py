"""What the user gives a run: its settings, its data and its rewards."""
