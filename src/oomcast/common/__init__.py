"""Code that both processes use. It imports the standard library only."""
