"""Patches of Tunix's learners, rollouts and models."""
