"""Number formats: small values that parse, print and cast."""

from octavo.formats.integer import INT8_CHANNEL, INT8_TOKEN, UINT8_TOKEN, Format, parse_format

__all__ = ["INT8_CHANNEL", "INT8_TOKEN", "UINT8_TOKEN", "Format", "parse_format"]
