"""The program of each type of workflow."""
