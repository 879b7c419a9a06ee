"""Task boards: their rows, and the rules that must hold inside each transaction."""
