"""Attention forward for Hopper: ping_pong.py, or pack_gqa.py for most large calls with head dimensions of at most 128.

With packed documents a Triton kernel follows either, which recomputes the tiles that another document's NaN has
reached.
"""

from torch import Tensor

from generated._shared.attention.kernel_forward import AttentionForward
from generated._shared.attention.tiles import row_spans
from generated._shared.hopper_attention.arguments import panel_width
from generated._shared.hopper_attention.ping_pong import Config, run_ping_pong
from generated.attention.sm90.pack_gqa import run_pack_gqa
from generated.attention.sm90.work import span_lengths
from justgoal_kernels.launch import cdiv, target

# By the wider tile.
TILES = {
    64: Config(consumers=3, block_n=128, stages=3, query_stages=2),
    128: Config(consumers=2, block_n=128, stages=2, query_stages=2),
    192: Config(consumers=2, block_n=128, stages=2, query_stages=1),
    256: Config(consumers=2, block_n=80, stages=2, query_stages=1),
}
NARROW = Config(
    consumers=2, block_n=128, stages=4, query_stages=2
)  # for 64 columns and a short window, most of which a taller tile would waste
DOCUMENT = 1024  # the length that is assumed for those of `document_ids`


def _suits_pack_gqa(call: AttentionForward, widest: int, reach: int, keys: int, has_edge: bool) -> bool:
    """Whether that kernel is the faster. On average a query sees so many `keys`, and `reach` without the documents.

    It takes about 3 us longer to start, and gains most where heads share the mask's edge or do not fill their tiles.
    """
    batch, heads, length, dim = call.query.shape
    steps = batch * heads * length * (keys + 192) // (128 * 128 * target().sm_count)  # of an SM, with their overhead
    shares_edge = has_edge and heads > call.key.shape[1]
    if widest > 128 or length <= 128 or steps < (30 if shares_edge else 60):
        return False
    if widest == 64:  # on longer spans three consumers are faster
        return shares_edge and reach <= 256
    return shares_edge or dim + call.value.shape[3] <= 192 or (has_edge and len(call.spans) > 1)


def supports() -> str | None:
    return None


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    document_ids: Tensor | None,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    length, key_length = query.shape[2], key.shape[2]
    spans = row_spans(length, key_length, left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    call = AttentionForward(query, key, value, None, sinks, spans, scale, softcap, output, lse, None)
    widest = 256 if panel_width(value) > 128 else max(panel_width(query), panel_width(value))
    packed = document_ids is not None or cu_seq_q is not None
    documents = cdiv(length, DOCUMENT) if document_ids is not None else 1 if cu_seq_q is None else len(cu_seq_q) - 1
    reach, keys = (
        span_lengths(length // count, key_length // count, left, right, bottom_right).mean
        for count in (1, max(documents, 1))
    )
    if not softcap and _suits_pack_gqa(call, widest, reach, keys, has_edge=packed or left >= 0 or right >= 0):
        nan_flag = run_pack_gqa(call)
    else:
        config = NARROW if widest == 64 and 0 <= left < 512 else TILES[widest]
        nan_flag = run_ping_pong(call, config, are_even=not packed and (left < 0) == (right < 0) and keys < 4096)
    call._replace(nan_flag=nan_flag).repair()
