"""The steps of hatch_build.py."""
