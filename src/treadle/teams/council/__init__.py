"""Councils, debates and swarms."""
