"""Foreground detection in video, offline and live."""

from torchlr.video.detector import ForegroundDetector
from torchlr.video.refiner import MaskRefiner
from torchlr.video.result import Detection, FrameDetection, overlay
