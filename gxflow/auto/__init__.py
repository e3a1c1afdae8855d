"""`train`: choosing defaults for the data and wiring the other layers together."""
