"""`scan` counts the tokens of images and videos as the model's processor does."""

import av
import numpy
import pytest
import transformers
from PIL import Image

from oomcast.common.errors import InputError
from oomcast.recipes.scan.headers import Shape, read_shape

SIZES = [(64, 48), (900, 300), (333, 1500)]
PARTS = [{"type": "image"}, {"type": "text", "text": "describe it"}]


@pytest.fixture(scope="module")
def processor(tokenizer):
    """It tiles an image, so that the number of tokens depends on the image's shape."""
    return transformers.LlavaNextProcessor(
        transformers.LlavaNextImageProcessor(),
        tokenizer,
        patch_size=14,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        image_token="<|image_pad|>",
        chat_template=tokenizer.chat_template,
    )


@pytest.fixture(scope="module")
def vision_model(processor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    processor.save_pretrained(folder)
    return folder


def row(name):
    return {"messages": [{"role": "user", "content": "<image>describe it"}], "images": [name]}


def test_headers_alone_give_the_processors_own_lengths(scan, processor, vision_model, tmp_path):
    prompt = processor.apply_chat_template([{"role": "user", "content": PARTS}])
    expected = []
    for index, size in enumerate(SIZES):
        image, path = Image.effect_noise(size, 50).convert("RGB"), tmp_path / f"{index}.png"
        expected.append(len(processor(text=prompt, images=[image])["input_ids"][0]))
        image.save(path)
        path.write_bytes(path.read_bytes()[:100])

    result = scan([row(f"{index}.png") for index in range(len(SIZES))], model=vision_model)

    assert len(set(expected)) > 1
    assert {found.index: found.length for found in result.longest} == dict(enumerate(expected))


def test_a_file_that_is_missing_remote_or_no_image_is_a_broken_row(scan, vision_model, tmp_path):
    Image.new("RGB", SIZES[0]).save(tmp_path / "good.png")
    (tmp_path / "bad.png").write_text("not found")
    names = ["good.png", "gone.png", "https://images.invalid/a.png", "bad.png"]
    result = scan([row(name) for name in names], model=vision_model)
    assert [(broken.line, broken.reason.id) for broken in result.broken] == [
        (2, "scan.no_media"),
        (3, "scan.remote_media"),
        (4, "scan.bad_media"),
    ]


def test_images_need_a_vision_model(scan):
    with pytest.raises(InputError, match="Name a vision model"):
        scan([row("a.png")])


def test_a_photo_taken_sideways_is_turned(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.new("RGB", (64, 48)).save(tmp_path / "a.jpg", exif=tags)
    assert read_shape("image", "a.jpg", [str(tmp_path)]) == Shape(height=64, width=48)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.mkv"])
def test_a_videos_header_gives_its_frames(tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=64, height=48)
        for _ in range(30):
            frame = av.VideoFrame.from_ndarray(numpy.zeros((48, 64, 3), "uint8"), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert read_shape("video", name, [str(tmp_path)]) == Shape(48, 64, 30, 10)
