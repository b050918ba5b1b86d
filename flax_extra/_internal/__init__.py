"""What the packages share and users never see. Nothing here is kept from release to release."""
