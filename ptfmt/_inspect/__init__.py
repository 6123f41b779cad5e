"""Answers about a checkpoint: what it holds, its statistics, and how it differs from another."""
