# Written by moe-convert. The settings are in ../config.pbtxt.
from moe_server.unary import UnaryModel


class TritonPythonModel(UnaryModel):
    pass
