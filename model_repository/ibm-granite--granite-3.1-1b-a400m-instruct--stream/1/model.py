# Written by moe-convert. The settings are in ../config.pbtxt.
from moe_server.stream import StreamModel


class TritonPythonModel(StreamModel):
    pass
