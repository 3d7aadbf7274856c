"""What goes wrong in float16, bfloat16 and int8."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {}
