# From the repository's root: docker build -f config/Dockerfile .
FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS certificates

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# `release` is much quicker to build.
ARG PROFILE=dist
ARG CARGO_BUILD_JOBS=default
RUN cargo build --profile "$PROFILE" --locked && cp "target/$PROFILE/nodeclaim-reaper" /

# A release has its binaries already, and passes them as the build context of this name.
FROM scratch AS binaries
ARG TARGETARCH
COPY --from=build /nodeclaim-reaper /linux-$TARGETARCH/

FROM debian:12.12-slim
ARG TARGETARCH
COPY --from=certificates /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=binaries /linux-$TARGETARCH/nodeclaim-reaper /usr/local/bin/
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["nodeclaim-reaper"]
CMD ["run"]
