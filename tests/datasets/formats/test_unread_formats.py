import pytest

import diffusion_policy

RLDS = {"1.0.0/dataset_info.json": b"{}", "1.0.0/features.json": b"{}", "1.0.0/a-train.tfrecord-00000-of-00001": b"1"}
ROS_2 = {"metadata.yaml": b"rosbag2_bagfile_information:\n  version: 8\n", "take_0.db3": b"SQLite format 3\0"}


@pytest.mark.parametrize(
    ("files", "given", "words"),
    [
        (RLDS, ["", "1.0.0", "1.0.0/a-train.tfrecord-00000-of-00001"], ["RLDS", "builder_from_directory"]),
        ({"take.bag": b"#ROSBAG V2.0\nE\0\0\0"}, ["", "take.bag"], ["ROS 1 bag", "rosbags"]),
        (ROS_2, ["", "take_0.db3"], ["ROS 2 bag", "rosbags"]),
        ({"take/take_0.mcap": b"\x89MCAP0\r\n\1"}, ["", "take", "take/take_0.mcap"], ["MCAP", "rosbags"]),
    ],
)
def test_the_message_names_the_format_and_how_to_convert_it(command, tmp_path, files, given, words):
    for name, content in files.items():
        (file := tmp_path / "recordings" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    for name in given:
        done = command("inspect", tmp_path / "recordings" / name)
        assert done.status == 2 and all(word in done.err for word in [*words, "EpisodeWriter"])


def test_a_zarr_opens_beside_the_bag_that_it_was_made_from(save, columns):
    path = save(columns)
    path.with_name("take.bag").write_bytes(b"#ROSBAG V2.0\n")
    with diffusion_policy.open_data(path.parent) as source:
        assert source.steps == 12
