"""The interactive page, on NiceGUI. The browser only draws: every number is computed here.

server    binds to loopback and serves the views
widgets   the frame, controls and charts that the views share
*_view    one page each
"""
