"""`layerscope selftest`: is the installed package right on this machine, and what does it cost?"""
