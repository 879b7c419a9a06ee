"""Skills: instructions that stay active once they are loaded."""
