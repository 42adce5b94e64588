"""Apart from the package's own file, so that any layer can import it."""

__version__ = "0.1.0"
