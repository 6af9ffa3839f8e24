"""Read an image's EXIF tags without decoding its pixels."""

from PIL import ExifTags, Image

from hsgdet.model.imagery.file_content import FileContent, open_content

# Pillow reads only the header of an upload, and `ImageSource.open` enforces its own pixel limit.
Image.MAX_IMAGE_PIXELS = None
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP")


def read_exif(content: FileContent) -> dict[int, object]:
    """Return the main and the camera tags by number; empty if there are none or they are bad."""
    try:
        with open_content(content) as file, Image.open(file, formats=_FORMATS) as image:
            # The base method reads the header alone; PNG's own would decode every pixel.
            exif = Image.Image.getexif(image)
            return {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    except (OSError, ValueError, SyntaxError):
        return {}
