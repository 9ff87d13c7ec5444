"""A module for each maker's format, beside the layouts that several share: lists, tables, heads and queries."""

from onnxval.detections.formats import (
    detr,
    indices,
    lists,
    paddle,
    ssd,
    tables,
    ultralytics,
    yolo_nas,
    yolov5,
    yolov6,
    yolox,
)

# Where two fit equally well, the earlier one is shown.
BOX_FORMATS = (
    lists.BOXES,
    tables.ROWS,
    indices.NMS,
    ssd.ANCHORS,
    yolov5.YOLOV5,
    yolov6.YOLOV6,
    ultralytics.YOLOV8,
    ultralytics.YOLO26,
    ultralytics.RT_DETR,
    yolox.YOLOX,
    yolo_nas.YOLO_NAS,
    detr.DETR,
    detr.RF_DETR,
    paddle.PADDLE,
    paddle.PICODET,
)
