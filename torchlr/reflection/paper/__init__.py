"""CLORD as published."""

from torchlr.reflection.paper.clord import PaperCLORD
