"""Agents that work together: workflows, councils, delegation, messaging and schedules."""
