"""Models that read a whole sequence at once: encoders, encoder-decoders and a tagger."""

import torch
import transformers as hf
from torch import Tensor, nn

from .case import BATCH, BATCH_SEQ, Case, Feed, encoder_sizes, fields, padding, plain, text


def bert(full: bool) -> Case:
    """BERT encoder and pooler (full: all-MiniLM-L6-v2)."""
    vocab, *sizes = (30522, 384, 1536, 6, 12) if full else (259, 64, 160, 2, 4)
    model = hf.BertModel(hf.BertConfig(vocab_size=vocab, **encoder_sizes(*sizes)))

    def feed(batch: int, seq: int) -> Feed:
        tokens = text(vocab, batch, seq)
        second = tokens["attention_mask"] * (torch.arange(seq) > seq // 3)
        return tokens | {"token_type_ids": second}

    inputs = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], BATCH_SEQ)
    outputs = {"last_hidden_state": BATCH_SEQ, "pooler_output": BATCH}
    return Case(model, fields(*outputs), inputs, outputs, feed, (2, 6), [(1, 7), (3, 19), (4, 64)])


def t5(full: bool) -> Case:
    """T5 encoder and decoder in one graph, no cache (full: t5-small)."""
    tiny = {"vocab_size": 259, "d_model": 64, "d_kv": 16, "d_ff": 160, "num_layers": 2}
    sizes = {} if full else tiny | {"num_heads": 4}
    config = hf.T5Config(**sizes, attn_implementation="eager")  # dynamo fails on T5's SDPA
    model = hf.T5ForConditionalGeneration(config)

    def feed(batch: int, seq: int, target: int) -> Feed:
        decoder_ids = torch.randint(config.vocab_size, (batch, target))
        return text(config.vocab_size, batch, seq) | {"decoder_input_ids": decoder_ids}

    inputs = {
        "input_ids": BATCH_SEQ,
        "attention_mask": BATCH_SEQ,
        "decoder_input_ids": "batch target",
    }
    outputs = {"logits": "batch target", "encoder_last_hidden_state": BATCH_SEQ}
    call = fields(*outputs, use_cache=False)
    sets = [(1, 7, 1), (3, 19, 9), (2, 45, 23)]
    gains = {".q.weight": config.d_kv**-0.5, "decoder.final_layer_norm.weight": config.d_model**0.5}
    return Case(model, call, inputs, outputs, feed, (2, 6, 5), sets, gains)


def whisper(full: bool) -> Case:
    """Whisper encoder and decoder in one graph, no cache (full: whisper-tiny)."""
    vocab, width, layers, heads, frames = (51865, 384, 4, 6, 3000) if full else (259, 64, 2, 4, 100)
    side = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    config = hf.WhisperConfig(
        vocab_size=vocab,
        d_model=width,
        max_source_positions=frames // 2,
        pad_token_id=0,
        **{f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in side.items()},
    )
    model = hf.WhisperForConditionalGeneration(config)

    def feed(batch: int, target: int) -> Feed:
        return {
            "input_features": torch.randn(batch, config.num_mel_bins, frames),
            "decoder_input_ids": torch.randint(vocab, (batch, target)),
            "decoder_attention_mask": padding(batch, target),  # else: unexportable aten::diff
        }

    inputs = {"input_features": BATCH}
    inputs |= dict.fromkeys(["decoder_input_ids", "decoder_attention_mask"], "batch target")
    outputs = {"logits": "batch target", "encoder_last_hidden_state": BATCH}
    call = fields(*outputs, use_cache=False)
    return Case(model, call, inputs, outputs, feed, (2, 6), [(1, 1), (3, 9), (2, 23)])


class Tagger(nn.Module):
    def __init__(self, vocab: int, width: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.lstm = nn.LSTM(width, hidden, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, 17)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(ids))[0]).log_softmax(-1)


def lstm(full: bool) -> Case:
    """A two-layer bidirectional LSTM tagger (full: 300-wide embedding, 256 hidden)."""
    vocab, width, hidden = (30000, 300, 256) if full else (259, 24, 40)

    def feed(batch: int, seq: int) -> Feed:
        return {"input_ids": text(vocab, batch, seq)["input_ids"]}

    model, sets = Tagger(vocab, width, hidden), [(1, 7), (3, 19), (4, 1)]
    gains = {"embed.weight": width**0.5, "head.weight": 4.0}
    return Case(
        model, plain, {"input_ids": BATCH_SEQ}, {"log_probs": BATCH_SEQ}, feed, (2, 6), sets, gains
    )
