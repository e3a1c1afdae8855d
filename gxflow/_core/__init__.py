"""Batching and checks, which users never see."""
