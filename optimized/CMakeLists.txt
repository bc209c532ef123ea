# Filled by the implementations' folders.
