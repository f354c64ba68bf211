"""Writes a video and a row for it, and prints the length that the real processor gives the row."""

import json

import av
import numpy
import transformers

MODEL, FPS, SECONDS = "Qwen2.5-VL-7B-Instruct", 10, 6
frames = numpy.zeros((FPS * SECONDS, 240, 320, 3), "uint8")
with av.open("clip.mp4", "w") as container:
    stream = container.add_stream("mpeg4", rate=FPS, width=320, height=240)
    for frame in frames:
        container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
    container.mux(stream.encode())

parts = [{"type": "video"}, {"type": "image"}, {"type": "text", "text": "describe it"}]
chat = [{"role": "user", "content": parts}]
with open("video.jsonl", "w") as file:
    json.dump({"messages": chat, "videos": ["clip.mp4"], "images": ["data/2.jpg"]}, file)

processor = transformers.AutoProcessor.from_pretrained(MODEL)
text = processor.apply_chat_template(chat, chat_template=processor.tokenizer.chat_template)
two_a_second = frames[:: FPS // 2]
print(len(processor(text=text, videos=[two_a_second], images=["data/2.jpg"])["input_ids"][0]))
