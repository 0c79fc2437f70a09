"""Reads a History and gives a picture or a finding. Nothing here knows of torch."""
