"""A gRPC client on `h2`, which shares no code with the server and sends whatever it is told to."""

import socket
import struct
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
import h2.settings

from motorpool.protos import policy_pb2 as pb

POLICY = "/motorpool.v1.PolicyService/"


def framed(message, flag=0):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return struct.pack(">BI", flag, len(data)) + data


def request_headers(method, **fields):
    """`method` is a path, or one of PolicyService's. A field that is None is left out."""
    usual = {":method": "POST", ":scheme": "http", ":authority": "localhost"}
    usual[":path"] = method if method[:1] in ("/", b"/") else POLICY + method
    usual |= {"te": "trailers", "content-type": "application/grpc"}
    own = {name.replace("_", "-"): value for name, value in fields.items()}
    return [(name, value) for name, value in (usual | own).items() if value is not None]


@dataclass
class RawCall:
    id: int
    headers: dict = field(default_factory=dict)
    """With the trailers."""
    data: bytearray = field(default_factory=bytearray)
    ended: bool = False
    reset: int | None = None

    @property
    def status(self):
        return int(self.headers["grpc-status"])

    def messages(self):
        found, at = [], 0
        while (end := at + 5 + int.from_bytes(self.data[at + 1 : at + 5])) <= len(self.data):
            found.append(bytes(self.data[at + 5 : end]))
            at = end
        return found


class Raw:
    """Unless it is `reading`, a call has no window for its replies until `read` gives it one."""

    def __init__(self, server, *, reading=True):
        host, _, port = server.address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        unchecked = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self.h2 = h2.connection.H2Connection(
            h2.config.H2Configuration(header_encoding="utf-8", **unchecked)
        )
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 2**30 * reading})
        self.h2.increment_flow_control_window(2**30)
        self.calls, self._pongs = {}, 0
        self.sync()

    def open(self, method, *, end=False, **fields):
        call = RawCall(self.h2.get_next_available_stream_id())
        self.h2.send_headers(call.id, request_headers(method, **fields), end_stream=end)
        self.calls[call.id] = call
        return call

    def offer(self, call, data):
        """Sends until the server gives no more window, or ends the call. Returns how much."""
        sent = 0
        while sent < len(data) and (self._room(call) or self.sync() or self._room(call)):
            self.h2.send_data(call.id, piece := data[sent : sent + self._room(call)])
            self.flush()
            sent += len(piece)
        return sent

    def send(self, call, data, *, end=False):
        while (data := data[self.offer(call, data) :]) and not call.ended:
            self.wait(lambda: call.ended or self._room(call))
        if end and call.reset is None:
            self.h2.end_stream(call.id)
        self.flush()

    def read(self, call):
        self.h2.increment_flow_control_window(2**30, call.id)

    def call(self, method, data, **fields):
        """The whole of one."""
        self.send(call := self.open(method, **fields), data, end=True)
        return self.finish(call)

    def finish(self, call):
        self.wait(lambda: call.ended)
        return call

    def resolve(self, model):
        (reply,) = self.call("Resolve", framed(pb.ResolveRequest(model=model))).messages()
        return pb.ResolveResponse.FromString(reply).route_id

    def sync(self):
        """Returns once the server has read all that was sent, and its answer to that has come."""
        for _ in range(2):
            self.h2.ping(bytes(8))
            self.wait(lambda before=self._pongs: self._pongs > before)

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def wait(self, condition):
        self.flush()
        while not condition():
            if not (data := self.socket.recv(2**20)):
                raise ConnectionResetError("the server closed the connection")
            for event in self.h2.receive_data(data):
                self._note(event, self.calls.get(getattr(event, "stream_id", None)))
            self.flush()

    def _room(self, call):
        if call.ended:
            return 0
        return min(self.h2.local_flow_control_window(call.id), self.h2.max_outbound_frame_size)

    def _note(self, event, call):
        match event:
            case h2.events.ResponseReceived() | h2.events.TrailersReceived():
                call.headers.update(event.headers)
            case h2.events.DataReceived():
                call.data += event.data
            case h2.events.StreamEnded():
                call.ended = True
            case h2.events.StreamReset():
                call.ended, call.reset = True, event.error_code
            case h2.events.PingAckReceived():
                self._pongs += 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
