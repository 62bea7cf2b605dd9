# AMD. The host needs only the kernel's amdgpu driver.
services:
  impasto:
    devices:
      - /dev/kfd
      - /dev/dri
    group_add:
      - video
      # By number: the image has no group of that name, and the number differs between hosts.
      - ${RENDER_GID:?set it to the output of stat -c %g /dev/kfd}
    ulimits:
      nofile: 65536
