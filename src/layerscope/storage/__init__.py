"""Run directories: Parquet files that a background thread writes and `load` reads."""
