"""Attention forward with dropout for Hopper: attention's ping_pong.py, which drops weights after it has summed them."""

from torch import Tensor

from generated._shared.attention.dropout import dropout_of
from generated._shared.attention.kernel_forward import AttentionForward
from generated._shared.attention.tiles import Visibility
from generated._shared.hopper_attention.arguments import panel_width
from generated._shared.hopper_attention.ping_pong import Config, run_ping_pong

# By the wider tile.
TILES = {
    64: Config(consumers=2, block_n=128, stages=4, query_stages=2),
    128: Config(consumers=2, block_n=128, stages=2, query_stages=2),
}


def supports() -> str | None:
    return None


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    document_ids: Tensor | None,
    seeds: Tensor,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    dropout_p: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    spans = Visibility(left, right, bottom_right, document_ids).query_spans(query.shape[2], key.shape[2])
    dropout = dropout_of(query, seeds, dropout_p)
    call = AttentionForward(query, key, value, None, sinks, spans, scale, softcap, output, lse, None, dropout)
    are_even = document_ids is None and (left < 0) == (right < 0) and key.shape[2] < 4096
    nan_flag = run_ping_pong(call, TILES[max(panel_width(query), panel_width(value))], are_even)
    call._replace(nan_flag=nan_flag).repair()
