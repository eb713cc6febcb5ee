"""All code specific to Push-T, including its own encoders and codecs. Other modules find it through `kinds`."""
