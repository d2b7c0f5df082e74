"""The kinds of media, each under the processor's argument that takes it."""

from procfeatures.modalities.audio import AudioModality
from procfeatures.modalities.base import Modality
from procfeatures.modalities.image import ImageModality
from procfeatures.modalities.video import VideoModality

MEDIA: dict[str, type[Modality]] = {"images": ImageModality, "audio": AudioModality, "videos": VideoModality}
