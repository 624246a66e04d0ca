"""`moe-client` in this process, and a relay to the real server that sees and spoils requests."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from typer.testing import CliRunner

from moe_client.cli import app


class Relay(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, stub):
        self._stub, self.url = stub, None
        self.sent = []  # the prompt and the parameters of each row that was passed on
        self.fault = lambda prompt: None  # an error's message, or a gRPC status, for an answer
        self.parameters = {}  # of the model, in place of its own

    def client(self, source, *flags, output=None):
        """Its exit status, standard error, and the records by row."""
        output = output or source.with_name(source.name + ".out")
        flags = "--url", self.url, "--max-tokens", 6, "--file", source, "--output", output, *flags
        done = CliRunner().invoke(app, list(map(str, flags)), catch_exceptions=False)
        return done.exit_code, done.stderr, records(output)

    def _pass(self, method, request, context):
        return getattr(self._stub, method)(request, metadata=context.invocation_metadata())

    def RepositoryIndex(self, request, context):
        return self._pass("RepositoryIndex", request, context)

    def ModelConfig(self, request, context):
        reply = self._pass("ModelConfig", request, context)
        for key, value in self.parameters.items():
            reply.config.parameters[key].string_value = value
        return reply

    def ModelStreamInfer(self, requests, context):
        request = next(requests)
        given = dict(zip((x.name for x in request.inputs), request.raw_input_contents, strict=True))
        parameters = json.loads(given["sampling_parameters"][4:])  # after its length
        prompt = given.get("text_input", b"")[4:].decode()
        if "messages" in given:
            prompt = "|".join(x["content"] for x in json.loads(given["messages"][4:])["messages"])
        fault = self.fault(prompt)
        if isinstance(fault, grpc.StatusCode):
            context.abort(fault, "the connection was lost")
        if fault:
            return iter([service_pb2.ModelStreamInferResponse(error_message=fault)])
        if prompt and not parameters.get("tokenize_only"):
            self.sent.append((prompt, parameters))
        return self._pass("ModelStreamInfer", iter([request]), context)


@contextlib.contextmanager
def relay_to(url):
    with grpc.insecure_channel(url) as channel, ThreadPoolExecutor(24) as pool:
        relay, server = Relay(service_pb2_grpc.GRPCInferenceServiceStub(channel)), grpc.server(pool)
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(relay, server)
        relay.url = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield relay
        finally:
            server.stop(None).wait()


def records(path):
    def number(record):
        return int(record.get("row", record["id"]).removeprefix("batch_req_").partition("-")[0])

    return sorted(map(json.loads, path.read_bytes().split(b"\n")[:-1]), key=number)
