"""`layerscope run`: an unchanged script, watched."""
