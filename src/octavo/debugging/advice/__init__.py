"""The changes to a model's recipe that are most worth making, each tried on a sample of the data."""
