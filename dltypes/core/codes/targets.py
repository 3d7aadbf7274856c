"""What a deployment target will not take."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {}
