"""The `gxflow` command."""

#: Each method's name on the command line, and its public class.
METHODS = {"flow-matching": "FlowMatching", "imm": "IMM", "meanflow": "MeanFlow"}
