"""Images, audio and video, as files of their own or in WebDataset tars. None is decoded."""
