"""Data frames and CSV files to arrays and back. These need pandas."""

import importlib.util

if importlib.util.find_spec("pandas") is None:
    raise ModuleNotFoundError(
        "Tables need pandas. Install it with `pip install pandas`, or gxflow's `tables` extra.",
        name="pandas",
    )
