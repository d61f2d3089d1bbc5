"""The text service's messages, to and from protobuf."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from ...protos import policy_pb2
from ...protos import text_pb2 as pb
from ..errors import InvalidInputError
from ..rows import Usage
from ..text import Message, OptionScores, Piece, Sampling


def encode_messages(messages: Sequence[Message]) -> list[pb.ChatMessage]:
    try:
        return [pb.ChatMessage(**message._asdict()) for message in messages]
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"a message's role and content must be text, and its images a list of bytes: {error}"
        ) from None


def decode_messages(messages: Iterable[pb.ChatMessage]) -> list[Message]:
    return [Message(message.role, message.content, message.images[:]) for message in messages]


def encode_generate(
    model: str | None, messages: Sequence[Message], sampling: Sampling
) -> pb.GenerateRequest:
    return pb.GenerateRequest(model=model, messages=encode_messages(messages), **asdict(sampling))


def decode_sampling(message: pb.GenerateRequest) -> Sampling:
    optional = ("max_tokens", "top_k", "top_p", "seed")
    given = {name: getattr(message, name) for name in optional if message.HasField(name)}
    return Sampling(temperature=message.temperature, stop=tuple(message.stop), **given)


def encode_piece(piece: Piece) -> pb.GenerateResponse:
    usage = None if piece.finish is None else policy_pb2.Usage(**piece.usage._asdict())
    return pb.GenerateResponse(
        text=piece.text, finish=piece.finish, usage=usage, version=piece.version
    )


def decode_piece(message: pb.GenerateResponse) -> Piece:
    return Piece(
        message.text, message.finish or None, _decode_usage(message.usage), message.version
    )


def encode_scores(scores: OptionScores) -> pb.ScoreResponse:
    return pb.ScoreResponse(
        probabilities=scores.probabilities,
        conditional=scores.conditional,
        none_of_them=scores.none_of_them,
        temperature=scores.temperature,
        usage=policy_pb2.Usage(**scores.usage._asdict()),
        version=scores.version,
    )


def decode_scores(message: pb.ScoreResponse) -> OptionScores:
    return OptionScores(
        message.probabilities[:],
        message.conditional,
        message.none_of_them,
        message.temperature,
        _decode_usage(message.usage),
        message.version,
    )


def _decode_usage(message: policy_pb2.Usage) -> Usage:
    return Usage(*(getattr(message, name) for name in Usage._fields))
