"""Integer work on shapes and strides, which the back ends and the front ends share."""
