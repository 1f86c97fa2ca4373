"""What people see of a run: console lines, W&B, pictures and the report."""
