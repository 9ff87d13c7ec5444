"""Speech synthesis, recognition and voice detection. What the recognisers hear is spoken by Piper."""

from __future__ import annotations

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort

from real_models.sources import Inputs, export, from_hub, from_wheel

RATE = 16_000
# "Is it a bug, or only rounding?"
_PHONEMES = "ɪz ɪt ɐ bˈʌɡ, ɔːɹ ˈoʊnli ɹˈaʊndɪŋ?"
_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PIPER_RATE = 22_050
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
# Silero reads 512 new samples at a time, after the last 64 of the chunk before.
_CHUNK, _CONTEXT = 512, 64


def piper(path: Path) -> Inputs:
    """With both noise scales at 0, so that its random nodes have no effect."""
    from huggingface_hub import hf_hub_download

    from_hub(*_PIPER, path)
    numbers = json.loads(Path(hf_hub_download(_PIPER[0], f"{_PIPER[1]}.json")).read_text())["phoneme_id_map"]
    ids = [numbers[symbol][0] for symbol in "_".join(f"^{_PHONEMES}$")]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array([0, 1, 0], np.float32)}


def kokoro(path: Path) -> Inputs:
    """Seeded tokens and a seeded style stand in for a text and a voice file."""
    from_hub(_KOKORO, "onnx/model_quantized.onnx", path)
    random = np.random.default_rng(0)
    ids, style = [0, *random.integers(43, 69, 6), 0], random.normal(0, 0.1, (1, 256))
    return {"input_ids": np.array([ids]), "style": style.astype(np.float32), "speed": np.ones(1, np.float32)}


@functools.cache
def utterance() -> np.ndarray:
    from scipy.signal import resample_poly

    with tempfile.TemporaryDirectory() as folder:
        inputs = piper(path := Path(folder, "piper.onnx"))
        samples = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]
    return resample_poly(samples.ravel(), RATE, _PIPER_RATE).astype(np.float32)


def whisper_encoder(path: Path) -> Inputs:
    from transformers import WhisperFeatureExtractor, WhisperModel

    name = "openai/whisper-tiny"
    features = WhisperFeatureExtractor.from_pretrained(name)(utterance(), sampling_rate=RATE, return_tensors="np")
    encoder = WhisperModel.from_pretrained(name).encoder
    return export(encoder, {"input_features": features["input_features"]}, ["last_hidden_state"], path)


def wav2vec2(path: Path) -> Inputs:
    from transformers import Wav2Vec2ForCTC

    samples = utterance()[None]
    inputs = {"input_values": (samples - samples.mean()) / samples.std()}
    return export(Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"), inputs, ["logits"], path)


def _chunks(samples: np.ndarray) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(samples, _CONTEXT + _CHUNK)[::_CHUNK].copy()


def silero_step(path: Path) -> Inputs:
    """One chunk. Its LSTM lies inside nested If nodes."""
    from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx", path)
    return {"input": _chunks(utterance())[10:11], "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(RATE)}


def silero_sequence(path: Path) -> Inputs:
    """Half a minute at once, which is about 1,000 steps of its LSTM."""
    from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad_16k_sequence.onnx", path)
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": _chunks(np.resize(utterance(), 32 * RATE)), "h": state, "c": state}
