"""Builds images. Each is one immutable EROFS file, named by its digest.

recipe, steps, model         what a build is asked to do, and what the daemon knows of an image
builder, workshop, cache     follow a recipe, and reuse the steps that have run before
origins, sources, running    the image that a build begins with, the files that it takes, and its commands
dockerfile/                  turns a Dockerfile into steps
context, patterns            pack a client's files for upload
packages                     the commands behind apt, pip and npm steps
references                   names in Docker's form
registry, mirrors, logins    pull with skopeo
worker                       the process that unpacks and packs, with the modules below
tree, layers, archives       a file system in memory, and the archives that are applied to it
copying, modes               the layers that COPY and WORKDIR make
flatten, erofs               between a tree and an image file
saved/                       a sandbox's own files, as a layer over its image
"""
