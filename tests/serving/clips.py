"""The speech that the tests send, as 16 kHz samples."""

import io
from pathlib import Path

import soundfile

SAMPLE_RATE = 16_000

SPOKEN_SENTENCES = [
    "The morning train left the station a few minutes late.",
    "My brother is reading a book about the moon.",
    "Please bring two cups of coffee to the garden.",
    "Every child in the village knows the way to the river.",
]
SPEECH, _ = soundfile.read(Path(__file__).parents[2] / "examples" / "speech.flac")
SENTENCES = SPEECH.reshape(len(SPOKEN_SENTENCES), -1)
SPANISH, _ = soundfile.read(Path(__file__).with_name("spanish.flac"))


def as_wav(samples):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, SAMPLE_RATE, format="WAV")
    return buffer.getvalue()
